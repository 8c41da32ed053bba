"""`compare`: ways to learn a class, tuned alike and scored side by side."""
