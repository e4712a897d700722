"""The step loop. It schedules sequences and their cache pages, and handles only integers."""
