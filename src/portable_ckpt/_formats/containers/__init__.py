"""Zip, tar and compression, whatever they hold."""
