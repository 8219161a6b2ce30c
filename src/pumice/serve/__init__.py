"""OpenAI's HTTP API for a language model."""

try:
    import pydantic  # noqa: F401
    import starlette  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError("pumice.serve needs `pip install 'pumice[serve]'`") from error

from pumice.serve.server import Server

__all__ = ["Server"]
