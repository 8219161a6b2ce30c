"""ResNet-18, with the names that torchvision and timm give its weights."""

from pumice import nn


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        self.conv1 = nn.Conv(inputs, outputs, 3, stride=stride, padding=1, bias=False)
        self.conv2 = nn.Conv(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm(outputs), nn.BatchNorm(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            shortcut = nn.Conv(inputs, outputs, 1, stride=stride, bias=False)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm(outputs))

    def forward(self, x):
        inner = nn.relu(self.bn1(self.conv1(x)))
        return nn.relu(self.bn2(self.conv2(inner)) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, classes=1000):
        self.conv1, self.bn1 = nn.Conv(3, 64, 7, stride=2, padding=3, bias=False), nn.BatchNorm(64)
        self.maxpool = nn.MaxPool(3, stride=2, padding=1)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.avgpool, self.fc = nn.AdaptiveAvgPool(1), nn.Linear(512, classes)

    def forward(self, x):
        x = self.maxpool(nn.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.flatten(self.avgpool(x)))
