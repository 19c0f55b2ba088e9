"""Texts and files to documents."""
