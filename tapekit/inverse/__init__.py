"""What is done with a functional: finding the optimum, and its error bars."""
