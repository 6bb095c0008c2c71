"""The one path of a call, under lists, groups and meshes: describe, find the plan, bind, run."""
