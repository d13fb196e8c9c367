"""In a worker: finds the wanted rows of each step, reduces them, and packs them."""
