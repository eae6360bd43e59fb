"""Running a function on several ranks, split by the process that the code runs in.

The caller (`client`) hands a job to a server (`server`, `supervisor`), which starts the ranks
(`rank`), waits for them and kills what they leave. The caller then reads what each rank wrote
in the job's folder, and decides who is to blame (`verdict`).
"""
