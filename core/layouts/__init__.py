"""Layouts, which say where a file's columns hold each field, and how a record is matched with one."""
