"""Finds the faults in a reply that a client has received, whoever wrote it. Shadow mode and `doctor` both use it."""
