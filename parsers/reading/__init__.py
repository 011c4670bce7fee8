"""Reading a turn: generators over a tape, from the turn down to the values in a call."""
