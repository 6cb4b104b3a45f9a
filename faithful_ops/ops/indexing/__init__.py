"""Reading and writing by index, by mask and through a view."""
