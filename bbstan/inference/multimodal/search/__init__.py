"""The search for peaks: start schedules for the multistart driver, and estimates of what they missed."""
