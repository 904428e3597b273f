"""The command line. A command imports its heavy dependencies only when it is called."""
