# One record a line. After training, `tinygen sample --count 20` writes a menu.
data:
  source: ../data/dishes.txt
  format: lines
