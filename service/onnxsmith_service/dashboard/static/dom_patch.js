// In-place DOM updates, which preserve focus, checkboxes, scroll positions and open <details>.

// Modifies `currentNode` until it equals `newNode`.
export function patchNode(currentNode, newNode) {
  if (currentNode.isEqualNode(newNode)) return;
  if (!(currentNode instanceof Element)) {
    currentNode.data = newNode.data;
    return;
  }
  const names = new Set([...currentNode.getAttributeNames(), ...newNode.getAttributeNames()]);
  for (const name of names) {
    const value = newNode.getAttribute(name);
    if (name === "open" || value === currentNode.getAttribute(name)) continue;
    if (value === null) currentNode.removeAttribute(name);
    else currentNode.setAttribute(name, value);
  }
  patchChildren(currentNode, newNode);
}

function getNodeKey(node) {
  return node.id || node.nodeName;
}

// Reconciles the children by id, or else by tag name and order.
export function patchChildren(currentParent, newParent) {
  const unmatchedByKey = Map.groupBy(currentParent.childNodes, getNodeKey);
  const matches = [...newParent.childNodes].map((newChild) => ({
    newChild,
    currentChild: unmatchedByKey.get(getNodeKey(newChild))?.shift(),
  }));
  for (const child of [...unmatchedByKey.values()].flat()) child.remove();

  let cursor = currentParent.firstChild;
  for (const { currentChild, newChild } of matches) {
    // Moving an element removes its focus, so remove the text nodes before it instead.
    while (currentChild instanceof Element && cursor instanceof Text) {
      const textNode = cursor;
      cursor = cursor.nextSibling;
      textNode.remove();
    }
    if (currentChild && currentChild === cursor) cursor = cursor.nextSibling;
    else currentParent.insertBefore(currentChild ?? newChild, cursor);
    if (currentChild) patchNode(currentChild, newChild);
  }
}
