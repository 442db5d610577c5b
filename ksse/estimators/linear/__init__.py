"""The linear head that every classifier shares."""
