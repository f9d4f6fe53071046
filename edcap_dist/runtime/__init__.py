"""Runs tasks on workers: in threads of this process, or on Ray actors."""
