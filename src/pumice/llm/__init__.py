"""Language models: open a GGUF file or a folder of transformers, and generate text."""

from pumice.llm.arguments import ContextError
from pumice.llm.engine.sampling import Token
from pumice.llm.generation import Generation, Step
from pumice.llm.model import LanguageModel, load
from pumice.llm.text.replies import Content, Reasoning, ToolCall

__all__ = [
    "Content",
    "ContextError",
    "Generation",
    "LanguageModel",
    "Reasoning",
    "Step",
    "Token",
    "ToolCall",
    "load",
]
