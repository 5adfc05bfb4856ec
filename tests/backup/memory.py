"""A bucket in memory, whose calls take simulated or no time."""

import asyncio

from plait.runtime.bucket import Listed, MissingObject


class MemoryBucket:
    """`before` is awaited ahead of each call, with its kind and its key or folder."""

    def __init__(self, delay=lambda: 0):
        self.objects = {}
        self.ever = {}  # what was put, even if it has been deleted
        self._delay = delay

    def __str__(self):
        return "memory"

    async def before(self, call, key):
        await asyncio.sleep(self._delay())

    async def put(self, key, data):
        await self.before("put", key)
        self.objects[key] = self.ever[key] = bytes(data)

    async def put_if_absent(self, key, data):
        await self.before("put", key)
        absent = key not in self.objects
        self.objects.setdefault(key, bytes(data))
        return absent

    async def get(self, key, at=0, size=None):
        await self.before("get", key)
        if key not in self.objects:
            raise MissingObject(f"the bucket has no object {key}")
        return self.objects[key][at:][:size]

    async def list(self, folder=""):
        await self.before("list", folder)
        for key, data in list(self.objects.items()):
            if key.startswith(f"{folder}/" if folder else ""):
                yield Listed(key, len(data))

    async def delete(self, keys):
        for key in keys:
            await self.before("delete", key)
            self.objects.pop(key, None)
