"""One file for each way in which data can be given."""
