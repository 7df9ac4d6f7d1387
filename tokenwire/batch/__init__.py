"""Runs a data set through the gRPC API, with every row accounted for.

    dataset -> records -> rows -> check -> runner -> lines -> output

The input is read twice as a stream: once to check it and once to run it. Memory holds the rows in flight
and a few bytes for each other row.
"""
