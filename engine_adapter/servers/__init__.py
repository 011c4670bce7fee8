"""One adapter for each kind of inference server. `generic` is the base, and `kinds` tells the servers apart."""
