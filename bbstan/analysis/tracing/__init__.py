"""Find the independent units of a likelihood that is not a sum over the rows of one table.

In long format a person or a choice set has several rows, and only the data say which. `domain` executes the program
on the data's actual indices, and records in a `graph` the rows that each executed term reads. `units` takes the
connected components.
"""
