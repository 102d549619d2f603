"""One reader for each way of storing a matrix, into the types of gpu/formats/."""
