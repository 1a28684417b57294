"""The revision of the rules by which answers are made."""

# Raise this with every fix that may change an answer. A result of a lower revision still opens and says so, and no
# resumed run builds on it. 1 had a slack that was measured at a few members. 2 left out post-processing, moving crops
# and float16 sums, and had a smaller slack for errors that many paths share.
REVISION = 3
