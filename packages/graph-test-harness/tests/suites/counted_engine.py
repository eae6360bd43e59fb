"""Work to count, for this process and for workers. It imports torch only when it runs a graph."""

import os
import signal


class Runner:
    def dummy_batch(self):
        return "dummy"

    @staticmethod
    def static(value):
        return value

    @classmethod
    def named(cls):
        return cls.__name__

    async def step(self):
        return "stepped"

    @property
    def size(self):
        return 1


class Child(Runner):
    pass


def capture(size=1, step=1):
    import torch

    graph, value = torch.cuda.CUDAGraph(), torch.zeros(size, device="cuda")
    with torch.cuda.graph(graph):
        value += step
    graph.value = value
    return graph


def serve(order, *, then_die=False):
    """Capture two graphs, and replay them in this order."""
    from graph_test_harness import emulate_cuda

    with emulate_cuda():
        graphs = [capture(), capture()]
        for index in order:
            graphs[index].replay()
    Runner().dummy_batch()
    if then_die:
        os.kill(os.getpid(), signal.SIGKILL)


def serve_on_request(connection):
    from graph_test_harness import emulate_cuda

    with emulate_cuda():
        graph = capture()
        connection.send("ready")
        for _ in range(connection.recv()):
            graph.replay()


def dummies(count):
    for _ in range(count):
        Runner().dummy_batch()


def dummies_on_request(connection):
    while count := connection.recv():
        dummies(count)
        connection.send("done")


def dummies_with_no_room():
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    dummies(1)


def dummies_in_a_grandchild(count):
    import multiprocessing

    worker = multiprocessing.get_context("spawn").Process(target=dummies, args=(count,))
    worker.start()
    worker.join()
