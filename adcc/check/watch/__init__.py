"""Watches a run, and finds each gradient that it computes, whatever computes it."""
