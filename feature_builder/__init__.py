"""What a column is, and how its values become ids."""
