"""Turn a folder of runs into tables and figures."""
