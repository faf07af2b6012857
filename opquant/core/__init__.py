"""Number formats, graph access and the records that the other layers exchange. Private."""
