"""One study for each question: its settings, its arms, its figures, and its claim if it has one."""
