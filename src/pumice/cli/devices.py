"""`pumice devices`."""

from pumice.cli.terminal import say, table
from pumice.core.errors import DeviceError
from pumice.core.text import format_bytes
from pumice.runtime import discovery


def devices() -> None:
    """List the devices, and say why a GPU is missing."""
    table(
        ("id", "name", "kind", "memory", "driver", "features"),
        (
            (
                device.id,
                device.name,
                device.kind,
                format_bytes(device.memory) if device.memory else "",
                device.driver,
                ", ".join(sorted(device.features)),
            )
            for device in discovery.devices()
        ),
    )
    say("")
    try:
        say(f'"auto" is {discovery.resolve("auto").id}.')
    except DeviceError as error:
        say(f'"auto" fails: {error}')
    for problem in discovery.problems():
        say(f"- {problem}")
