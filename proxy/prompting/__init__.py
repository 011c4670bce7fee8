"""The way in: a request becomes the prompt that the model was trained to see."""
