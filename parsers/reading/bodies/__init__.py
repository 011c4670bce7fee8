"""Reading what a call holds, in each kind of body, into JSON text."""
