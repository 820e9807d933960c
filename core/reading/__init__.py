"""Turns a data set's records into samples, and refuses those that would be misread."""
