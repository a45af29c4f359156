"""Data sets: fetched, read, checked, scaled, dealt to clients and poisoned."""
