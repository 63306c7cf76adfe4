"""Put known loads on a GPU, and set what the product measures beside them."""
