"""The backend for a GPU, in Triton. No launch depends on a value that is on the device, so all can be captured."""
