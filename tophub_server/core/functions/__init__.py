"""What a MetaSchedule function computes, read from the JSON of any release, with no TVM."""
