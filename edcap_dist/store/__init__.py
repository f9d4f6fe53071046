"""Where scans and estimates keep their results: in memory, or in a folder on a disk or in a bucket."""
