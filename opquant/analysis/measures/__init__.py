"""The measures of the verdict, by kind of output. Each takes one sample at a time and gives figures at the end."""
