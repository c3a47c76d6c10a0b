"""Tells in which order output began to wait in several pipes, however late they are read."""

import select


class ArrivalOrder:
    """Edge-triggered epoll lists descriptors in the order in which they became ready. Without it, none is known."""

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = set(descriptors)
        self._waiting: list[int] = []
        self._epoll = None
        if hasattr(select, "epoll"):
            self._epoll = select.epoll()
            for descriptor in descriptors:
                self._epoll.register(descriptor, select.EPOLLIN | select.EPOLLET)

    def take_earlier(self, descriptor: int) -> list[int]:
        """Return the pipes whose output has waited longer than this one's. The caller reads them, and then this one."""
        ready = self._epoll.poll(0, len(self._descriptors)) if self._epoll else []
        self._waiting += [each for each, _ in ready if each not in self._waiting]
        if descriptor not in self._waiting:
            return []
        place = self._waiting.index(descriptor)
        earlier, self._waiting = self._waiting[:place], self._waiting[place + 1 :]
        return earlier

    def close(self, descriptor: int) -> None:
        """Give up one pipe. The epoll is closed with the last."""
        self._descriptors.discard(descriptor)
        if self._epoll and not self._descriptors:
            self._epoll.close()
