"""Sorting, order statistics, searches and distinct items."""
