"""What a script gets when it touches a weight, a gradient or optimizer state of which a rank stores only a part.

One mechanism serves all three, at every stage and under tensor parallelism:

- A *source* is such a logical tensor. It can be gathered, and can adopt this rank's part of new values.
- The script holds a *stand-in*: a tensor with the source's shape and no values.
- An operation on a stand-in runs on a *mirror*, a plain whole copy of the source. Any one rank may ask for that.
- If it changed the mirror, each rank adopts its part, after a barrier. So an edit by only some is an error.
- A mirror lives as long as any tensor shares its memory, and meanwhile follows its source, as a view does in PyTorch.
"""
