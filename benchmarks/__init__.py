"""Each benchmark times the product and a stated baseline in one run, and compares their results."""
