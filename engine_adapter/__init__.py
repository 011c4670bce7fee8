"""One contract for every decode engine, an adapter for each server, and the bundled engine."""
