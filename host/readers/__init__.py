"""Reading a lab's recordings and labelled folders."""
