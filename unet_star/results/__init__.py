"""Result folders, and their figures in words and pictures."""
