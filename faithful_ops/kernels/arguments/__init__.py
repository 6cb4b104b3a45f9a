"""Options that the stock translations drop, and calls that they get wrong. All other calls go on to them."""
