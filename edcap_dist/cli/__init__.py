"""The edcap-dist command."""
