"""What every other package builds on: operations on batches, random numbers, and checks of users' arguments."""
