"""The protocols, a folder for each family of models, and opening and saving them."""
