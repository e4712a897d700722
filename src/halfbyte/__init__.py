"""An inference engine and server for gpt-oss."""

__version__ = "0.1.0"
