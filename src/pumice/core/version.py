"""The version of Pumice."""

VERSION = "0.1.0"
